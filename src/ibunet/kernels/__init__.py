"""Faster ways to the results of plain PyTorch code, which stands beside each call of them.

`support` says where they run. The Triton modules are imported only there.
"""
