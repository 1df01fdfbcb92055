//! The guest's whole program. `Mailbox::run_natively` and `content` say the same in Rust.

use super::content::{
    GROUP, LINK_FACTOR, LINK_STEP, LINK_STRIDE, LINKS_IN_GROUP, PAGE, WRITE_COUNT_AT,
};
use super::mailbox::{Task, slot};
use crate::load::shuffle::SPREAD;

const SIZE: usize = 512;

// On entry rdi is the mailbox, rsi is RAM and rbp is the doorbell. There is no stack.
// rcx counts stops, rbx is the stop's offset, r8 carries the last load, and r15 is a constant.
std::arch::global_asm!(
    ".pushsection .rodata.overbook_guest_program, \"a\"",
    ".globl overbook_guest_program",
    ".hidden overbook_guest_program",
    ".balign 8",
    "overbook_guest_program:",
    "    movabs r15, {spread}",
    ".Lguest_burst:",
    "    xor ecx, ecx",
    ".Lguest_stop:",
    "    cmp rcx, [rdi + 8 * {stops}]",
    "    jae .Lguest_leave",
    "    cmp qword ptr [rdi + 8 * {halt}], 0",
    "    jne .Lguest_leave",
    "    mov rbx, [rdi + 8 * rcx + 8 * {route}]",
    "    lea r9, [rsi + rbx]",
    "    mov rdx, [rdi + 8 * {task}]",
    "    cmp edx, {fill}",
    "    je .Lguest_fill",
    "    cmp edx, {chase}",
    "    je .Lguest_chase",
    // Read, or write.
    "    mov rax, r8",
    "    shr rax, 55",
    "    add r8, [r9 + 8 * rax]",
    "    imul r8, r15",
    "    cmp edx, {write}",
    "    jne .Lguest_done",
    "    lock inc qword ptr [r9 + {write_count_at}]",
    ".Lguest_done:",
    "    mov rax, [rdi + 8 * {hops_per_stop}]",
    "    add [rdi + 8 * {hops}], rax",
    "    inc rcx",
    "    jmp .Lguest_stop",
    ".Lguest_leave:",
    "    mov [rbp], eax",
    "    jmp .Lguest_burst",
    //
    ".Lguest_chase:",
    "    mov edx, {links}",
    ".Lguest_hop:",
    "    mov rbx, [rsi + rbx]",
    "    dec edx",
    "    jnz .Lguest_hop",
    "    jmp .Lguest_done",
    // r10 is the tag, rax the random word, and rdx the offset in the page.
    ".Lguest_fill:",
    "    mov r10, [rdi + 8 * {seed}]",
    "    xor r10, rbx",
    "    imul r10, r15",
    "    mov rax, r10",
    "    xor edx, edx",
    ".Lguest_line:",
    ".irp at, 0, 8, 16",
    "    inc rax",
    "    imul rax, r15",
    "    mov [r9 + rdx + \\at], rax",
    ".endr",
    ".irp at, 24, 32, 40, 48, 56",
    "    mov [r9 + rdx + \\at], r10",
    ".endr",
    "    add edx, 64",
    "    cmp edx, {page}",
    "    jb .Lguest_line",
    // r10 is now the start of the group.
    "    mov r10, rbx",
    "    and r10, -{group}",
    "    xor edx, edx",
    ".Lguest_link:",
    "    lea rax, [rbx + rdx]",
    "    imul rax, rax, {link_factor}",
    "    add rax, {link_step}",
    "    and eax, {group} - 1",
    "    add rax, r10",
    "    mov [r9 + rdx], rax",
    "    add edx, {link_stride}",
    "    cmp edx, {page}",
    "    jb .Lguest_link",
    "    jmp .Lguest_done",
    ".org overbook_guest_program + {size}",
    ".popsection",
    size = const SIZE,
    spread = const SPREAD,
    task = const slot::TASK,
    stops = const slot::STOPS,
    seed = const slot::SEED,
    hops_per_stop = const slot::HOPS_PER_STOP,
    hops = const slot::HOPS,
    halt = const slot::HALT,
    route = const slot::ROUTE,
    fill = const Task::Fill as u32,
    write = const Task::Write as u32,
    chase = const Task::Chase as u32,
    page = const PAGE,
    group = const GROUP,
    links = const LINKS_IN_GROUP,
    link_factor = const LINK_FACTOR,
    link_step = const LINK_STEP,
    link_stride = const LINK_STRIDE,
    write_count_at = const WRITE_COUNT_AT,
);

// SAFETY: the assembly above defines the symbol: read-only, aligned, and padded to `SIZE` bytes.
unsafe extern "C" {
    #[link_name = "overbook_guest_program"]
    pub safe static PROGRAM: [u64; SIZE / 8];
}
