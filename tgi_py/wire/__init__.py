"""Stubs generated from proto/, and the packing of what they carry."""
