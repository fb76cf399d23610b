"""The latent, top-k and linear layers of a swapped model, whose work lies outside its interface."""
