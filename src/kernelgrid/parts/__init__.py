"""Pieces that several kernel files share. Yours may import them too."""
