"""Small end-to-end runs that measure what each recipe learns. The manual reports their results.

Start one from the repository's root, as in `python -m demos.adapt_digits`. Each trains what it needs on
a CPU, under runs/, and all but `compare_families` fail if they miss their target. They use moediff's
internals to take measurements, so do not copy them: examples/ has code on the public interface.
"""
