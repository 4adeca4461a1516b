fn main() -> std::process::ExitCode {
    breakerd::cli::main()
}
