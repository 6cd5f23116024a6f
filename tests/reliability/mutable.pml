/* The protocol of shmreplay/kernels/mutable.py, in every interleaving.
 *
 * One slot holds row 0 and, once the ring's writer has come round, row 1. Two updaters change row 0
 * while a reader copies whichever row is there. One updater may be killed between any two of its
 * steps, and a repairer then frees the version word. A pause is just one more interleaving.
 *
 * A value names its row in its tens and its update in its ones. Defining a WITHOUT_ name takes one
 * safeguard out; verify.py shows that each is needed.
 */

#define EMPTY 0
#define CLAIMED -1
#define COMMITTED(id) (id + 1)
#define NOBODY 0

short stamp = COMMITTED(0);
byte count, owner;      /* The version word: both change in one instruction. */
byte front[2], back[2]; /* Two copies, each of two words so that it can tear. */

bool killed, dead;
byte newest; /* The value of the last update or write that finished. */

inline update(value) {
    atomic { seen = count; free = owner == NOBODY }
#ifndef WITHOUT_STAMP_CHECK
    free = free && stamp == COMMITTED(0);
#endif
    d_step {
#ifndef WITHOUT_COMPARE_AND_SWAP
        free = free && count == seen && owner == NOBODY;
#endif
        owner = (free -> seat : owner)
    }
    if
    :: free ->
#ifdef WITHOUT_SECOND_COPY
        idle = seen % 2;
#else
        idle = 1 - seen % 2;
#endif
        front[idle] = value;
        back[idle] = value;
#ifdef WITHOUT_SECOND_COPY
        d_step { count = seen + 2; owner = NOBODY; newest = value }
#else
        d_step { count = seen + 1; owner = NOBODY; newest = value }
#endif
    :: else
    fi;
    atomic { seen = 0; idle = 0; free = false }
}

active proctype survivor() {
    byte seat = 1, seen, idle; bool free;
    update(1);
    update(2)
}

active proctype victim() {
    byte seat = 2, seen, idle; bool free;
    { update(3); end: false } unless { d_step { killed -> dead = true; seen = 0; idle = 0 } }
}

active proctype killer() {
    killed = true
}

active proctype repairer() {
    dead -> if :: owner == 2 -> owner = NOBODY :: else fi
}

active proctype writer() {
    bool free;
    stamp = CLAIMED;
    d_step { /* The loop of start_anew() ends with one successful swap, or finds an owner. */
#ifdef WITHOUT_PASSING_OVER
        free = true;
#else
        free = owner == NOBODY;
#endif
#ifdef WITHOUT_WRITERS_COUNT
        count = (free -> count - count % 2 : count)
#else
        count = (free -> count + 2 - count % 2 : count)
#endif
    }
    if
    :: free -> front[0] = 10; back[0] = 10; d_step { stamp = COMMITTED(1); newest = 10 }
    :: else -> stamp = EMPTY
    fi
}

active proctype reader() {
    byte seen, front_copy, back_copy; short held; bool whole_update, own_update;
    held = stamp;
    do
    :: held > EMPTY ->
        seen = count;
        front_copy = front[seen % 2];
        back_copy = back[seen % 2];
#ifndef WITHOUT_SECOND_CHECK
        if :: count != seen -> skip :: else -> break fi
#else
        break
#endif
    :: else -> break
    od;
    atomic {
        whole_update = held <= EMPTY || stamp != held || front_copy == back_copy;
        own_update = held <= EMPTY || stamp != held || COMMITTED(front_copy / 10) == held;
        assert(whole_update);
        assert(own_update)
    }
}

/* That nobody waits is SPIN's own check for invalid end states. */
active proctype auditor() {
    bool last_update_stays, word_is_free;
    if
    :: d_step { stamp > EMPTY && front[count % 2] != newest -> assert(last_update_stays) }
    :: atomic { timeout -> word_is_free = owner == NOBODY; assert(word_is_free) }
    fi
}
