"""Voxel grids in world space, and the file formats that hold them."""
