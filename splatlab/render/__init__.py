"""`splatlab render`: stills and videos of a trained run."""
