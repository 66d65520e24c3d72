from strategies.eagle3.fusion import fuse_network as make_lean

__all__ = ["make_lean"]
