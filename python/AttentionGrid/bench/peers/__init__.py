"""Other implementations, each at its best settings. Only the benchmark uses them."""

# What the command line may name.
NAMES = ("sdpa", "flash", "cudnn", "onnx", "flex", "pytorch", "compiled")
