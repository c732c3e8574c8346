"""What makes a model faster and smaller on a CPU."""
