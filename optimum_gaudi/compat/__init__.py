"""optimum-habana's and older transformers' spellings, translated once at the edge."""
