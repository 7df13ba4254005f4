search:
  boost: 0.2  # A search lists the guides before the API's many short entries.
