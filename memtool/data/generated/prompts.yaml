# Prompts that no memory bears on; the backbone's own reply is their target. Separated by bars.
unrelated: >-
  What is the capital of {country}? | What language is spoken in {country}? | What currency does {country} use? |
  Where is {country}? | What is the population of {country}? | Which river runs through {city}? | What is {city} known for? |
  What should I see in {city}? | Who was {famous}? | When was {famous} born? | What is {famous} famous for? |
  Where did {famous} live? | Who wrote {classic}? | What is {classic} about? | Who invented the {invention}? |
  When was the {invention} invented? | How does a {invention} work? | What is {concept}? | Explain {concept} simply. |
  Why does {concept} matter? | What colour is {natural}? | What is {natural} made of? | What is a {noun}? |
  What does "{adjective}" mean? | Give me a synonym for {adjective}. | What is the opposite of {adjective}? |
  Write a short poem about a {noun}. | Tell me a story about a {animal}. | Tell me a joke. | Tell me about {subject}. |
  What is {small} plus {small2}? | What is {hour} times {small}? | How many days are there in {month}? |
  How many legs does a {animal} have? | What does a {animal} eat? | How long does a {animal} live? |
  Suggest a name for a {animal}. | How do I cook {food}? | What goes well with {food}? | Is {food} healthy? |
  How do I clean a {thing}? | How can I get better at {pastime}? | What does a {job} do? | How do I become a {job}? |
  How should I prepare for a {event}? | Write an email to my {relative} about a {event}. | What is a good gift for a {relative}? |
  How do I choose a strong password? | Translate "{noun}" into French. | List three facts about {subject}. |
  Write a Python function that sorts a list. | How do I speed up a {system}? | What is the largest planet? |
  What is the tallest mountain on Earth? | What is the boiling point of water? | Which day comes after {weekday}? |
  Hello! | Hi, how are you? | Thanks, that helps. | Good morning | Who are you? | What is your name? | What can you do? |
  Give me some tips for {task}. | Recommend a {title_kind}. | Describe a {adjective} {noun}. | Name a kind of {liking}.
country: France, Japan, Brazil, Egypt, Canada, India, Italy, Australia, Mexico, Germany, China, Spain, Kenya, Sweden
famous: Isaac Newton, Marie Curie, Mozart, Cleopatra, Charles Darwin, Napoleon, Shakespeare, Gandhi, Picasso, Ada Lovelace
classic: Hamlet, Pride and Prejudice, the Odyssey, Moby Dick, Frankenstein, War and Peace, Don Quixote
invention: telephone, light bulb, steam engine, printing press, radio, compass, battery, microscope, computer
concept: gravity, photosynthesis, inflation, democracy, evolution, machine learning, DNA, recursion, climate change, a prime number
natural: grass, the sun, snow, the sea, a banana, blood, coal, the moon, sand, a cloud
# What surrounds the facts of a note.
aside: >-
  It has been a {adjective} week | Nothing else has changed | Remember to check the {thing} | The {event} went well |
  We talked about {subject} for a while | {first} says hello | More on this later | The weather was {adjective} on {weekday} |
  Please keep the {room} tidy | Do not touch the {thing} | Thanks again for helping out | I should really sleep more |
  There is still a lot to do before {month} | Nobody was sure about the {task} | Things are going fine so far |
  A few things worth writing down | We spent {span} on it and got nowhere | That was the easy part
heading: >-
  # Notes | # {Noun} {task} | Notes from {weekday} | ## About me | Things to remember: | Hi {first}, | {month} {day} |
  # The {event} | To do | Handover notes
opener: 'Also, | By the way, | Note that | Remember that | Just so you know, | For the record, | Oh, and | Update:'
closer: ', as usual | , I think | for now | , which is handy | this year | , if all goes well | (confirmed) | , so plan for that | at the moment'
request: 'Do you remember: | Remind me, | Quick question: | Tell me, | Sorry, | And | Hey,'
