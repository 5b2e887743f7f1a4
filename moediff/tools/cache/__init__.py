"""`moediff cache`: encoding a data set once."""
