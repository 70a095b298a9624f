# Builds a list of 20,000 nodes, and prints the sum of their keys.
#
# The plan beside this file names its instructions by address. So it is assembly, in a section that
# the tests link at 0x500000, and every toolchain gives it the same addresses.

	.intel_syntax noprefix
	.section .list, "ax", @progbits
	.globl	main
	.type	main, @function
main:
	.cfi_startproc
	push	rbx
	.cfi_adjust_cfa_offset 8
	.cfi_offset rbx, -16
	push	r12
	.cfi_adjust_cfa_offset 8
	.cfi_offset r12, -24
	sub	rsp, 8
	.cfi_adjust_cfa_offset 8
	xor	ebx, ebx
	xor	r12d, r12d
.Lbuild:
	mov	edi, 16
	call	malloc@PLT
	mov	[rax], rbx
	mov	[rax + 8], r12d
	mov	rbx, rax
	inc	r12d
	cmp	r12d, 20000
	jne	.Lbuild
	xor	esi, esi
.Lsum:
	add	esi, [rbx + 8]
	mov	rbx, [rbx]
	test	rbx, rbx
	jne	.Lsum
	lea	rdi, [rip + .Lformat]
	xor	eax, eax
	call	printf@PLT
	xor	eax, eax
	add	rsp, 8
	.cfi_adjust_cfa_offset -8
	pop	r12
	.cfi_adjust_cfa_offset -8
	pop	rbx
	.cfi_adjust_cfa_offset -8
	ret
	.cfi_endproc
	.size	main, . - main

	.section .rodata
.Lformat:
	.string	"%u\n"

	.section .note.GNU-stack, "", @progbits
