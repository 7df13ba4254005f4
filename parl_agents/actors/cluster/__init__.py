"""Actors on an xparl cluster."""
