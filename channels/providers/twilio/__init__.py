"""Twilio SMS and voice."""
