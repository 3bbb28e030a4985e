"""What `precision` does to products, convolutions and embeddings."""
