"""What `train` and `cv` run on."""
