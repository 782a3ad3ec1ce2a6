from lazyshard._launcher.command import main

if __name__ == "__main__":
    main()
