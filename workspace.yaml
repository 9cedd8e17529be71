load_from:
  - python_file:
      relative_path: definitions.py
      working_directory: .
