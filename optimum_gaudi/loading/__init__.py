"""How weights get from their files to the ranks: rank 0 reads them, and sends them to the others."""
