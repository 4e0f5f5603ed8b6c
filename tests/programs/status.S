/* A program that is quick to send over a serial line. It exits with status 42. */
	.globl _start
_start:
	mov $42, %edi
	mov $60, %eax
	syscall
