backend: csv
