"""`moediff bench check`: the whole product on a GPU, part by part."""
