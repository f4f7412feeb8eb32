"""Many runs from one command. Only the workers load TensorFlow."""
