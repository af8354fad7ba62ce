"""Worlds: each samples scenes, renders them, and generates question programs and text."""
