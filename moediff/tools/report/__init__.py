"""`moediff report`: one HTML page on how runs learned, and on what their experts do."""
