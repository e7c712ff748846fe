"""Code from outside vitscale that recipes name as `module:name`. See docs/extending.md."""
