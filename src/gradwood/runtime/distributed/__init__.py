"""Workers in several processes, over torch.distributed."""
