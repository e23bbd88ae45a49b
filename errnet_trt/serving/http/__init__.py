"""The HTTP server behind `errnet-trt serve`, and its page."""
