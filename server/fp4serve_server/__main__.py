from fp4serve_server.cli import main

if __name__ == "__main__":
    main()
