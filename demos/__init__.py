"""Runs that measure what each recipe learns. They use moediff's internals, and are not for copying."""
