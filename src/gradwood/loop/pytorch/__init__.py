"""The state of PyTorch that training and the debugger both save and restore."""
