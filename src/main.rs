// Many small buffers are made on one thread and freed on another, which the system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // By default freed pages are returned after a second, in which a busy capture frees tens of megabytes.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 10);
    afterword::main()
}
