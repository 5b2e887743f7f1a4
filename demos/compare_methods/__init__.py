"""Which training methods reach the published recipe's quality sooner, on Fashion-MNIST."""
