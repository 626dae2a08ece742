version: v2
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
  except:
    # protoc derives Python's import path from the folder, which is therefore the Python package.
    - PACKAGE_DIRECTORY_MATCH
breaking:
  use:
    - FILE
