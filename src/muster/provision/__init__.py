"""Bringing hosts to a wanted state: settings, files, images and containers."""
