"""Starting a child process, talking to it, ending it and explaining its death.

Only the modules that run in the child import torch.
"""
