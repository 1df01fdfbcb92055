fn main() -> std::process::ExitCode {
    overbook::main()
}
