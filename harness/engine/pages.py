from harness.engine.mapped_files import MappedFiles

__all__ = ["MappedFiles"]
