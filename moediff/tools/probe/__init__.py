"""`moediff probe`: how well a linear layer tells classes from the features of a frozen UNet."""
