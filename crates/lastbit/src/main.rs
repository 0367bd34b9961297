fn main() -> std::process::ExitCode {
    lastbit::cli::main(std::env::args_os().skip(1).collect(), None).into()
}
