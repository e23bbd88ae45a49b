"""What `predict` stores: the journal, object lists, the gallery and mask files."""
