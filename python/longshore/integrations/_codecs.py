"""What the plug-ins must know of the codecs. The pool knows which there are."""

# These lose precision. In return a page has a fixed size and all that its slots hold, so it can be stored as it lies.
LOSSY = ("lossy8", "lossy5", "lossy4")
