"""`moediff probe`: the accuracy of a linear classifier on the features of a frozen UNet."""
