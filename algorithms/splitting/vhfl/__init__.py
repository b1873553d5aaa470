"""VHFL."""
