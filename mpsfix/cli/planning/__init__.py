"""What `mpsfix plan` is made of: it reads a config, runs a layer of each kind without data, and adds up the bytes."""
