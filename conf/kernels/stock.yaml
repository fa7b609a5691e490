preset: stock
