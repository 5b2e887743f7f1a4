"""One module for each format. To add one, subclass `Source` here and add a row to `config.KINDS`."""
