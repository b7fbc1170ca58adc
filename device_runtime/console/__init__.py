"""What `edge-device` and `edge-sdk` share: how they print, fail and stop."""
