/* The slot protocol of shmreplay/kernels/ring.py, and recovery, in every interleaving.
 *
 * Two writers lap a ring of two slots while a reader copies a row. One writer may be killed
 * between any two of its steps; a repairer frees its claims, and a newcomer may take its seat.
 * A pause is just one more interleaving.
 *
 * Each statement on shared memory stands for one atomic instruction, in program order.
 * test_orderings.py checks that the compiled kernels ask for that order.
 *
 * Defining a WITHOUT_ name takes one safeguard out. verify.py shows that each is needed.
 */

#define CAPACITY 2
#define MAX_IDS 5 /* More than two laps. A writer that finds none left gives up, as add() does. */
#define SEATS 2

#define EMPTY 0
#define CLAIM(seat) (-1 - seat)
#define COMMITTED(id) (id + 1)
#define SLOT(id) (id % CAPACITY)

byte head;
short stamp[CAPACITY];
byte front[CAPACITY], back[CAPACITY]; /* A row is two words, so that it can tear. */
bool busy[SEATS];

bool owner_lock[SEATS] = true; /* The file locks, which go when their process does. */
bool repair_lock[SEATS];

bool killed;
byte acknowledged[CAPACITY]; /* The stamp of the newest row in each slot whose add() returned. */

inline claim() {
    seen = stamp[SLOT(id)];
    do
#ifdef WITHOUT_LAP_CHECK
    :: seen >= EMPTY ->
#else
    :: seen >= EMPTY && seen <= id ->
#endif
        d_step {
#ifdef WITHOUT_COMPARE_AND_SWAP
            claimed = true;
#else
            claimed = stamp[SLOT(id)] == seen;
#endif
            stamp[SLOT(id)] = (claimed -> CLAIM(seat) : stamp[SLOT(id)])
        }
        if
        :: claimed -> break
        :: else -> seen = stamp[SLOT(id)]
        fi
    :: else -> break
    od
}

inline add() {
#ifndef WITHOUT_BUSY_MARK
    busy[seat] = true;
#endif
    do
    :: d_step { !claimed && head < MAX_IDS -> id = head; head++ }
       claim()
    :: claimed ->
        front[SLOT(id)] = COMMITTED(id);
        back[SLOT(id)] = COMMITTED(id);
        stamp[SLOT(id)] = COMMITTED(id);
        break
    :: !claimed && head == MAX_IDS -> break
    od;
    atomic {
        busy[seat] = false;
        if
        :: claimed && COMMITTED(id) > acknowledged[SLOT(id)] ->
            acknowledged[SLOT(id)] = COMMITTED(id)
        :: else
        fi;
        claimed = false; id = 0; seen = 0
    }
}

inline write_rows() {
    do
    :: head < MAX_IDS -> add()
    :: else -> break
    od
}

active proctype survivor() {
    byte seat = 0, id; short seen; bool claimed;
    write_rows()
}

active proctype victim() {
    byte seat = 1, id; short seen; bool claimed;
    { write_rows(); end: false } unless {
        d_step { killed -> owner_lock[seat] = false; claimed = false; id = 0; seen = 0 }
    }
    /* The newcomer, whose claims look like those of the dead. */
end_waiting:
    atomic { !busy[seat] && !repair_lock[seat] -> owner_lock[seat] = true }
    write_rows()
}

active proctype killer() {
    killed = true
}

active proctype repairer() {
    byte seat = 1, slot;
end:
#ifdef WITHOUT_PROOF_OF_DEATH
    d_step { busy[seat] -> repair_lock[seat] = true }
#else
    d_step { busy[seat] && !owner_lock[seat] -> repair_lock[seat] = true }
#endif
    for (slot : 0 .. CAPACITY - 1) {
        stamp[slot] = (stamp[slot] == CLAIM(seat) -> EMPTY : stamp[slot])
    }
    busy[seat] = false;
    repair_lock[seat] = false
}

active proctype reader() {
    byte id, front_copy, back_copy; bool whole_row;
    atomic { select (id : 0 .. 4) } /* Any id: live, in flight, overwritten or not yet issued. */
#ifndef WITHOUT_FIRST_CHECK
    if
    :: stamp[SLOT(id)] == COMMITTED(id)
    :: else -> goto discard
    fi;
#endif
    front_copy = front[SLOT(id)];
    back_copy = back[SLOT(id)];
#ifndef WITHOUT_SECOND_CHECK
    if
    :: stamp[SLOT(id)] == COMMITTED(id)
    :: else -> goto discard
    fi;
#endif
    atomic {
        whole_row = front_copy == COMMITTED(id) && back_copy == COMMITTED(id);
        assert(whole_row)
    }
discard:
    atomic { id = 0; front_copy = 0; back_copy = 0; whole_row = false }
}

#define DUE(slot) (acknowledged[slot] > 0 && acknowledged[slot] + CAPACITY > head)
#define HELD(slot) (stamp[slot] == acknowledged[slot] && front[slot] == stamp[slot] \
                    && back[slot] == stamp[slot])

/* Can look at any moment. That nobody waits is SPIN's own check for invalid end states. */
active proctype auditor() {
    bool acknowledged_rows_stay, no_slot_lost;
    if
    :: d_step {
        DUE(0) && !HELD(0) || DUE(1) && !HELD(1) -> assert(acknowledged_rows_stay)
    }
    :: atomic {
        timeout ->
        no_slot_lost = stamp[0] >= EMPTY && stamp[1] >= EMPTY;
        assert(no_slot_lost)
    }
    fi
}
