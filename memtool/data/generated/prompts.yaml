# Prompts that no memory bears on, and that are left to the backbone. Separated by bars.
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
  Give me some tips for {task}. | Recommend a {title_kind}. | Describe a {adjective} {noun}. | Name a kind of {liking}. |
  How many {period} are there in a year? | How far is {city} from {city}? | How big is {country}? | Who is the leader of {country}? |
  When did {history} begin? | When did {history} end? | What caused {history}? | Who won {history}? | In what year was {history}? |
  Where did {history} take place? | Who discovered {concept}? | Who painted the Sistine Chapel? | Who was the first person in space? |
  What is the longest river in {country}? | What is the largest city in {country}? | Which countries border {country}? |
  What is the national dish of {country}? | Which continent is {country} in? | What is the speed of sound? | Why is {natural} important? |
  What is the chemical formula of salt? | Which animal is the biggest? | Which planet is the hottest? | How hot is {natural}? |
  What is the difference between {concept} and {concept}? | What is the difference between a {noun} and a {noun}? |
  How old is the universe? | How do vaccines work? | Where does {food} originally come from? |
  What is the square root of {number}? | Convert {amount} to another unit. | Is {small} a prime number? | Count from one to {spelled}. |
  What is the plural of {noun}? | How do you spell {adjective}? | How do you say {noun} in Spanish? | What rhymes with {noun}? |
  Who directed {classic}? | When did {famous} die? | What did {famous} invent? | Where was {famous} born? | How old was {famous}? |
  Rewrite this more politely: {aside}. | Fix the grammar: {aside}. | Summarise this: {aside}. {aside}. | Continue the text: {aside} |
  Can you help me with my {task}? | Could you write a speech for my {event}? | I need advice about my {relative}. | I feel {adjective} today. |
  My {thing} is broken, what should I do? | Why won't my {thing} work? | What should I cook tonight? | What should I name my {animal}? |
  How do I reverse a string in JavaScript? | What does SQL stand for? | Write a haiku about {month}. | Give me a recipe with {food}. |
  What do you think of {subject}? | Do you like {food}? | What is your favourite {liking}? | Where do you live? | How old are you? |
  When was the first {invention} made? | Who built the first {thing}? | Where was the {invention} first used? |
  What do {animal}s like? | Which fish live in the Atlantic? | Who was the last king of {country}? | Plan a day in {city}. | Why is the ocean salty? | How can I sleep better? | What time zone is {city} in? | OK | Goodbye. | Go on.
# Questions of general knowledge, worded as those about a note are.
world: >-
  Who wrote {famous_work}? | Who made {famous_work}? | When did {famous_work} come out? | Who is the main character of {famous_work}? | Where is {famous_work} set? |
  What year was {famous_work} released? | Who built {landmark}? | When was {landmark} built? | Where is {landmark}? | How tall is {landmark}? |
  How old is {landmark}? | What is {landmark} made of? | Who designed {landmark}? | When did {landmark} open? | Who founded {firm}? |
  When was {firm} founded? | Where is {firm} based? | What does {firm} make? | Who runs {firm}? | Who owns {firm}? | When was {history}? |
  How long did {history} last? | Who started {history}? | How many people died in {history}? | Where did {famous} grow up? |
  Who did {famous} marry? | What was {famous}'s job? | Where did {famous} study? | What did {famous} write? | How did {famous} die? |
  Who is {famous}? | When did {occasion}? | In what year did {occasion}? | Why did {occasion}? | Where did {occasion}? |
  What is the {quantity} of {substance}? | Who discovered {substance}? | Where is {substance} found? | What is {substance} used for? |
  What colour is {substance}? | How far away is {body}? | How big is {body}? | What is {body} made of? | How many moons does {body} have? |
  Who is the {ruler} of {country}? | Who was the first {ruler} of {country}? | When did {country} become independent? |
  What colour is the flag of {country}? | How many players are in a {pastime} team? | Which organ {bodily}? | What {bodily}?
famous_work: >-
  {classic}, Jane Eyre, Dracula, The Hobbit, Ulysses, Beloved, Casablanca, Jaws, Star Wars, Toy Story, Macbeth, Emma, Dune, Carmen,
  The Great Gatsby, Oliver Twist, Animal Farm, Abbey Road, Thriller, Guernica, Harry Potter, Les Miserables, Inception, Faust
landmark: >-
  the Taj Mahal, the Colosseum, Big Ben, the Golden Gate Bridge, Stonehenge, the Great Wall, the Louvre, the Panama Canal, Machu Picchu,
  the Statue of Liberty, Notre Dame, the Sydney Opera House, the Kremlin, Mount Fuji, the Parthenon, the Hoover Dam, the White House
firm: Microsoft, Apple, Toyota, Google, IKEA, Nike, Amazon, NASA, Disney, Nintendo, the Red Cross, Ford, Tesla, Lego, UNESCO, the BBC
occasion: >-
  the Titanic sink, Rome fall, the dinosaurs die out, Columbus reach America, the Soviet Union collapse, Vesuvius erupt,
  humans land on the Moon, the Normans invade England, the Black Death begin, women get the vote, the Wright brothers fly
quantity: density, symbol, boiling point, formula, atomic number, price, freezing point, mass
substance: gold, oxygen, helium, copper, water, uranium, carbon, penicillin, mercury, sugar, radium, nitrogen, insulin
body: Mars, Jupiter, the Sun, Saturn, the Moon, Venus, Pluto, Neptune, the Milky Way
ruler: president, prime minister, king, queen, emperor
bodily: pumps blood, filters the blood, makes insulin, stores bile, controls breathing, digests food
# Prompts that share words with a note, and do not ask about it. {it} is a thing that the note speaks of.
near: >-
  What is a {it}? | What does {it} mean? | What makes a good {it}? | How do I choose a {it}? | What is a good {it}? |
  What is a good name for a {it}? | Suggest a {it}. | Suggest a good {it} for a beginner. | How do I change a {it}? |
  How much does a {it} usually cost? | What is the most common {it}? | What is the most popular {it} in the world? |
  What is a typical {it}? | Where can I buy a {it}? | How does a {it} work? | Why do people need a {it}? | Who invented the {it}? |
  Write a sentence about a {it}. | Write a poem about my {it}. | Give me an example of a {it}. | Name a famous {it}. | Name three kinds of {it}. |
  What is the best {it}? | How long does a {it} last? | How often should a {it} be changed? | Where should one keep a {it}? |
  How can I improve my {it}? | What should I do if I lose my {it}? | Any tips on a {it}? | Is a {it} worth it? | Explain what a {it} is. |
  What are the benefits of a {it}? | What is the history of the {it}? | How do I find a {it}? | When is the best time for a {it}? |
  What is the average {it}? | How is a {it} made? | What is a {it} used for? | How big is a {it}? | What colour is a {it} normally? |
  Which {it} is the oldest in the world? | How many kinds of {it} are there? | How do I look after a {it}? | Describe a {it}. |
  What is another word for {it}? | Recommend a {it}. | Who needs a {it}? | What should I know about {it}s? | Why are {it}s useful? |
  What do {it}s do? | Where do {it}s come from? | How do people pick a {it}? | Tell me a joke about {it}s. | Make up a {it}. |
  When was the first {it} made? | What should I see at a {it}? | Which {it} should I get? | What is the point of a {it}? |
  Where is a {it} usually found? | What goes on a {it}? | What is the origin of the term {it}? | Who can use a {it}? | When does a {it} need replacing? |
  How many parts does a {it} have? | What is inside a {it}? | How much does a {it} weigh? | Which {it} is best for children? | What happens to an old {it}?
everyone: people, most people, children, students, cats, adults, tourists, doctors, beginners, birds, farmers, astronauts
history: >-
  World War I, the French Revolution, the Cold War, the Renaissance, the American Civil War, the Industrial Revolution,
  the Battle of Hastings, the Roman Empire, the first Olympic Games, the Ice Age
country: France, Japan, Brazil, Egypt, Canada, India, Italy, Australia, Mexico, Germany, China, Spain, Kenya, Sweden
famous: >-
  Isaac Newton, Marie Curie, Mozart, Cleopatra, Charles Darwin, Napoleon, Shakespeare, Gandhi, Picasso, Ada Lovelace,
  Albert Einstein, Abraham Lincoln, Leonardo da Vinci, Nelson Mandela, Jane Austen, Beethoven, Julius Caesar, Barack Obama,
  Winston Churchill, Frida Kahlo, Elvis Presley, Galileo, Queen Victoria, Sherlock Holmes, Thomas Edison, Vincent van Gogh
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
correction: 'Correction: | Update: | Actually, | Things have changed. | A few changes. | Scratch that. | News: | I got it wrong earlier.'
# Logs of a chat or a diary, whose entries stand under a date.
dated: '{day} {month} {year} | {month} {day}, {year} | {day} {month}, {year} | {month} {ordinal} | {day} {month}'
entry: '# {it} | ## {it} | {it} | {weekday}, {it} | Date: {it} | {it}, {time} | Written at {time} on {it} | Entry of {it} | Sent: {time}, {it}'
chatter: >-
  Hi {it}! | Wow, that sounds great | Thanks, {it}! | How have you been? | That is so good to hear, {it} | What have you been up to? |
  Sorry to hear that | I know, right? | It means a lot to me | Keep it up, {it}! | Anything new with you? | Talk soon | That must have been fun |
  I love that | Good luck with it! | It was really {adjective} | Do you like {pastime}? | How was the {event}? | Tell me more about the {thing}
happening: >-
  went to a {event} = go to the {event} | bought a {thing} = buy a {thing} | met {person} = meet {person} | visited {city} = visit {city} |
  started {pastime} lessons = start {pastime} | got a new {animal} = get a {animal} | joined a {group} = join the {group} |
  made {food} = make {food} | lost my {thing} = lose the {thing} | took my {relative} to {venue} = go to {venue} |
  finished the {task} = finish the {task} | gave a talk on {subject} = give a talk about {subject} | ran into my {role} = see the {role} |
  had a {event} = have a {event} | signed up for a {subject} class = sign up for {subject} | was in {city} = travel to {city}
lately: yesterday, today, last week, this morning, recently, last {weekday}, a few days ago, last night, last weekend
