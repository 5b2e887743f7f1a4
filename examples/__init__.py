"""Code to copy when you extend moediff. It uses only the names in `moediff.__all__`."""
