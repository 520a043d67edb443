//go:build !purego

#include "go_asm.h"
#include "textflag.h"

// FOLD sets sum to next plus the halves of sum times those of k.
#define FOLD(k, next, sum, scratch) \
	VPCLMULQDQ $0x11, k, sum, scratch; \
	VPCLMULQDQ $0x00, k, sum, sum;     \
	VPTERNLOGD $0x96, next, scratch, sum

// COPY moves a block from the payload to the packet, and leaves it in reg.
#define COPY(at, reg) \
	VMOVDQU64 at(DX), reg; \
	VMOVDQU64 reg, at(BX)

// func foldAVX512(crcs *uint64, count int, data *byte, size, blocks int, k *factors, payload *byte)
TEXT ·foldAVX512(SB), NOSPLIT, $0-56
	MOVQ crcs+0(FP), DI
	MOVQ count+8(FP), R8
	MOVQ data+16(FP), SI
	MOVQ size+24(FP), R9
	MOVQ blocks+32(FP), R10
	MOVQ k+40(FP), AX
	MOVQ payload+48(FP), DX

	VMOVDQU64       factors_toEnd(AX), Z8
	VBROADCASTI32X4 factors_byBlock(AX), Z9
	VBROADCASTI32X4 factors_byTwoBlocks(AX), Z13
	VMOVDQU         factors_by128(AX), X10
	VMOVDQU         factors_by64(AX), X11
	VMOVDQU         factors_bthMask(AX), X12

packet:
	// Four zeros, and the BTH with the register added to its first word.
	VMOVD   (DI), X0
	VPXOR   (SI), X0, X0
	VPSLLDQ $4, X0, X0
	VPOR    X12, X0, X0

	// It moves onto the first quarter of the first block. The other quarters of Z0 and Z1 are zero.
	VPCLMULQDQ $0x11, X10, X0, X1
	VPCLMULQDQ $0x00, X10, X0, X0
	TESTQ      DX, DX
	JNZ        fill
	VPTERNLOGD $0x96, 12(SI), Z1, Z0

	LEAQ 76(SI), BX
	MOVQ R10, CX
	DECQ CX
	JZ   reduce
	BTQ  $0, CX
	JC   pairs
	FOLD(Z9, (BX), Z0, Z1)
	ADDQ $64, BX
	DECQ CX

pairs:
	// An odd number of blocks is left. Two sums take them in turn, so neither waits for its products.
	VMOVDQU64 (BX), Z2
	DECQ      CX
	JZ        join

pair:
	FOLD(Z13, 64(BX), Z0, Z1)
	FOLD(Z13, 128(BX), Z2, Z3)
	ADDQ $128, BX
	SUBQ $2, CX
	JNZ  pair

join:
	FOLD(Z9, Z2, Z0, Z1)

reduce:
	// The quarters become 96 bits each, then their sum, and then 64 bits.
	VPCLMULQDQ    $0x11, Z8, Z0, Z1
	VPCLMULQDQ    $0x00, Z8, Z0, Z0
	VPXORQ        Z1, Z0, Z0
	VEXTRACTI64X4 $1, Z0, Y1
	VPXOR         Y1, Y0, Y0
	VEXTRACTI128  $1, Y0, X1
	VPXOR         X1, X0, X0
	VPCLMULQDQ    $0x10, X11, X0, X1
	VPXOR         X1, X0, X0
	VPEXTRQ       $1, X0, (DI)

	ADDQ $8, DI
	ADDQ R9, SI
	DECQ R8
	JNZ  packet

	VZEROUPPER
	RET

fill:
	// The same for an even number of blocks, which are copied into the packet on the way.
	LEAQ       12(SI), BX
	LEAQ       -2(R10), CX
	COPY(0, Z4)
	COPY(64, Z2)
	VPTERNLOGD $0x96, Z4, Z1, Z0

fillPair:
	ADDQ  $128, DX
	ADDQ  $128, BX
	TESTQ CX, CX
	JZ    join
	COPY(0, Z4)
	COPY(64, Z5)
	FOLD(Z13, Z4, Z0, Z1)
	FOLD(Z13, Z5, Z2, Z3)
	SUBQ  $2, CX
	JMP   fillPair
